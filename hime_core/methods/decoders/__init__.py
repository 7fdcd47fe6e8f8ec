"""The arms that change how tokens are chosen, or mend an answer afterwards, where a method changes weights."""
