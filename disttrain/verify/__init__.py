"""`disttrain verify`: record a script's first updates on two layouts, and compare them.

launch.py starts rank.py on each rank, which runs the script under recorder.py. The reference run also puts each window
through plain.py. compare.py turns the two records into a verdict.
"""
