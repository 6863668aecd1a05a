"""Programs that run inside the user's Ray cluster, with nothing but Ray and Python 3.9.

Each is sent as the text of its module followed by `main.py`. They lean on Ray's private names, so they check
what they find, and are tested on real Ray.
"""
