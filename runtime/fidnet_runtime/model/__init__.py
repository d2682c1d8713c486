"""The exported model file."""
