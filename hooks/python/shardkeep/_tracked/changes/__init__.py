"""Tells cheaply whether tensors have been moved or written."""
