"""Where editors find the Builder's operators: the stub beside this file, which `make catalogue` writes, lists them."""


class OperatorMethods:
    pass
