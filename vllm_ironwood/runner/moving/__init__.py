"""Copies pages and recurrent states between the devices and host memory, while steps go on."""
