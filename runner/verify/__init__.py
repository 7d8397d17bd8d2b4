"""`runner verify`: a short run, unbroken and with pauses, that shows whether a config resumes exactly."""
