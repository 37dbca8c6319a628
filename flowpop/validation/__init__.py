"""The certificate: a fast posterior judged by the exact likelihood."""
