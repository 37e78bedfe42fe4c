"""A plant's logs, as a historian or a spreadsheet has saved them."""
