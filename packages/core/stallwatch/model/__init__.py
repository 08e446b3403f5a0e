"""What every layer shares: incidents and their text, settings, errors and the fault guard."""
