"""Rewrites a Relax module binding by binding."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

Rewrite = Callable[[relax.BlockBuilder, Any], Any]
"""Gives a binding's new value, of the same type, or None to keep it."""


def rewrite_bindings(module: tvm.IRModule, rewrite: Rewrite) -> tvm.IRModule:
    """What is left unused goes."""

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_var_binding_(self, binding: Any) -> None:
            if (value := rewrite(self.builder_, binding)) is None:
                super().visit_var_binding_(binding)
            else:
                replaced = relax.VarBinding(binding.var, self.builder_.normalize(value))
                self.builder_.emit_normalized(replaced)

    rewriter = Rewriter(module)
    main = rewriter.visit_expr(module["main"])
    rewriter.builder_.update_func(module.get_global_var("main"), main)
    return relax.transform.DeadCodeElimination()(rewriter.builder_.get())


def replace_constants(module: tvm.IRModule, replace: Callable[[Any], Any]) -> tvm.IRModule:
    """In `main`."""

    @relax.expr_functor.mutator
    class Replacer(relax.PyExprMutator):  # type: ignore[misc]
        def visit_generic_const_(self, constant: Any) -> Any:
            return replace(constant)

    replaced = module.clone()
    replaced["main"] = Replacer(module).visit_expr(module["main"])
    return replaced


def add_kernel(module: tvm.IRModule, name: str, function: Any) -> None:
    """Under this very name. A block builder would merge it with an equal function."""
    reference = tvm.ir.GlobalVar(name)
    relax.expr._update_type(reference, function.ty)
    module[reference] = function.without_attr("global_symbol")


def operator_of(value: Any) -> str | None:
    """Such as `nn.relu` or `call_tir`."""
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return None


def kernel_called(value: Any) -> str | None:
    return str(value.args[0].name_hint) if operator_of(value) == "call_tir" else None


def kernel_calls(module: tvm.IRModule) -> list[str]:
    """The TIR functions that the module's Relax functions call, once for each call."""
    names: list[str | None] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, lambda e: names.append(kernel_called(e)))
    return [name for name in names if name]
