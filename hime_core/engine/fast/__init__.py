"""Every patch, kernel and private call that makes the engine faster. `HIME_FAST=0` switches all of it off."""
