"""What Accelerate, transformers and diffusers need besides the classes that users import."""
