"""`python -m disttrain.launch`: `accelerate launch`, which then follows TORCH_ELASTIC_SHUTDOWN_TIMEOUT on any torch."""

from accelerate.commands.launch import main

from disttrain.compat import torch_versions

if __name__ == "__main__":
    torch_versions.make_launcher_wait()
    main()
