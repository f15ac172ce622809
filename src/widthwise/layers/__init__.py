"""Layers and networks. One description gives both the finite network and its kernel."""
