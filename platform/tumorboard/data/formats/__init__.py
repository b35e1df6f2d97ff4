"""One reader per file format, each implementing `protocol.Scan`. `data.decoder` selects the reader."""
