"""What transformers knows of a model beyond its modules: its other stages, and its folders."""
