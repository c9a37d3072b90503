"""Halos: wanted boxes that overlap their neighbours, and reach beyond the array's ends."""
