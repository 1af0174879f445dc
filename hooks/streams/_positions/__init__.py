"""How far training has come through each stream."""
