"""What may be asked for at all: addresses, blocked domains, and the wishes of site owners."""
