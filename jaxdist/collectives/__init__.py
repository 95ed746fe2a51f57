"""How arrays travel between devices: axes, strategies and the wire."""
