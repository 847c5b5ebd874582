"""What users bring: folders, archives, tables and hub datasets, as captioned samples."""
