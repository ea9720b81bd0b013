"""Millicores, memory and tiles of a GPU, booked card by card. Nothing enforces them."""
