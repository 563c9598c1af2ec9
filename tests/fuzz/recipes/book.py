"""The recipes, by operator."""

RECIPES = {}


def recipe(names):
    def register(function):
        RECIPES.update(dict.fromkeys(names.split(), function))
        return function

    return register
