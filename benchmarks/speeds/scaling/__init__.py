"""What more ranks and a GPU give."""
