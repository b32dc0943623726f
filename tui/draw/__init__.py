"""Lines of styled text, and the boxes and tables made of them. No widgets."""
