"""The recurrent loop on CPU."""
