"""From bytes on disk to what each file has said."""
