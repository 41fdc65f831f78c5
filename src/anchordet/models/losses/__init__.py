"""Classification losses, box losses, and the criteria that apply them to matched anchors."""
