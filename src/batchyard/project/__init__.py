"""Reads a project folder and turns its cluster into what each node should be."""
