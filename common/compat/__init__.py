"""What keeps programs working that were written against earlier releases. Nothing new belongs here."""
