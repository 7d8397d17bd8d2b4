"""From a file to fields, to a batch, to the device."""
