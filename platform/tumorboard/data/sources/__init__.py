"""Readers that turn directories, label tables and archives into a manifest. Start at `manifest_reader`."""
