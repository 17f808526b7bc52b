"""Tests on a real kubelet, which `nox -s pods` runs. node.py says how."""
