"""Lines of styled text, and the boxes, tables and charts made of them. No widgets."""
