"""The full models' verdicts, by counting alone. Where counting cannot tell, they say so."""
