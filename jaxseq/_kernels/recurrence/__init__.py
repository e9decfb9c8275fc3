"""The recurrent loop and its derivatives."""
