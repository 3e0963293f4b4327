"""The vocabulary that all other folders share: errors, fields, rows, images and episodes."""
