"""Price an Asian call option by Monte Carlo."""

import numpy as np


def mean_payoff(returns, spot, strike):
    paths, days = returns.shape
    payoff = 0.0
    for path in range(paths):
        price = spot
        total = 0.0
        for day in range(days):
            price *= 1.0 + returns[path, day]
            total += price
        payoff += max(total / days - strike, 0.0)
    return payoff / paths


rng = np.random.default_rng(17)
returns = rng.normal(0.0002, 0.012, (3000, 250))
print(sum(mean_payoff(returns, 100.0, strike) for strike in range(85, 120, 5)))
