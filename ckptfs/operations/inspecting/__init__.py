"""Looking inside steps: their numbers, their differences, their space and their damage."""
