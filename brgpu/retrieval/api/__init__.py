"""The methods of `Index`, in layers: what it holds, learning, searching, and whole answers."""
