from engram.dispatch.op import Op
from tests.dispatch.toy import plan, reference


def parabola(x, factor):
    return op((x,), (factor,))


def save(ctx, tensors, options, y):
    ctx.save_for_backward(*tensors)
    (ctx.factor,) = options


def backward(ctx, grad_y):
    (x,) = ctx.saved_tensors
    return (2 * ctx.factor * x * grad_y,)


op = Op("toy_parabola(Tensor x, float factor) -> Tensor", plan.plan, plan.check, reference.formula)
op.differentiable(save, backward)
