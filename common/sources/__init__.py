"""The sources of a dataset (folders, archives, tables and hub datasets), read as captioned samples."""
