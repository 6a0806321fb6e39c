"""Rules that exist only because an earlier release behaved so."""
