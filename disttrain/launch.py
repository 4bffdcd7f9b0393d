"""`python -m disttrain.launch`: `accelerate launch`, which then follows TORCH_ELASTIC_SHUTDOWN_TIMEOUT on any torch."""

from accelerate.commands.launch import main

from disttrain.runtime import torch_compat

if __name__ == "__main__":
    torch_compat.make_launcher_wait()
    main()
