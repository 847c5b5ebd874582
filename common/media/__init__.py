"""Reading picture and video files as a good viewer shows them."""
