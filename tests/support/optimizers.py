"""Small optimizers in the shapes that libraries give theirs."""

import torch


class Lookahead(torch.optim.Optimizer):
    """A wrapper, which pulls the weights halfway back after every other step."""

    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, {})
        self.optimizer = optimizer
        self.slow = {weight: weight.detach().clone() for weight in self.param_groups[0]["params"]}
        self.steps = 0

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.steps += 1
        for weight, slow in self.slow.items() if self.steps % 2 == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


class TwoPasses(torch.optim.Optimizer):
    """Sharpness-aware minimization. Its own `step` is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = torch.optim.SGD(self.param_groups, lr=0.1)

    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["before"] = weight.data.clone()
            weight.data.add_(weight.grad.sign(), alpha=0.01)
        self.zero_grad()

    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(self.state[weight]["before"])
        self.base_optimizer.step()


class ScheduleFree(torch.optim.SGD):
    """What marks such an optimizer is that it has modes."""

    def train(self):
        pass

    def eval(self):
        pass


class StepsACopy:
    """DeepSpeed's ZeRO: the optimizer inside holds a flat copy of the weights."""

    def __init__(self, model):
        flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
        self.optimizer = torch.optim.SGD([flat], lr=0.1)
        self.param_groups = self.optimizer.param_groups
        self.step = self.optimizer.step
