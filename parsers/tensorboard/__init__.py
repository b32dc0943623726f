"""Scalars from TensorBoard's event files, read without TensorFlow or protobuf."""
