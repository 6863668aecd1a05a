"""The agent: programs that run inside the user's Ray cluster, with nothing but Ray and Python 3.9.

`main.py` is the job's entrypoint, and is given the text of the other modules. They lean on Ray's private names, so
they check what they find, and are tested on real Ray.
"""
