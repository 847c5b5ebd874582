"""What prep_latents.py does with its sources: decoding, encoding, and the record of what is done."""
