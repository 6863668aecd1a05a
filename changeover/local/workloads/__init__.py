"""The programs that the sample objects run on a real cluster. The stand-in for Ray imitates them."""
