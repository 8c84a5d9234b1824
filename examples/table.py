"""The automatic model on a raw table: categories, dates, missing values, an identifier and heteroscedastic noise."""

from pathlib import Path

import numpy as np
import pandas as pd

import phifit as pf

ROW_COUNT = 2000
rng = np.random.default_rng(0)
listings = pd.DataFrame(
    {
        "listing_id": np.arange(ROW_COUNT),
        "area": rng.lognormal(4.2, 0.35, ROW_COUNT),
        "floor": rng.integers(0, 9, ROW_COUNT),
        "district": rng.choice(["centre", "harbour", "hills"], ROW_COUNT),
        "listed": np.datetime64("2022-01-01") + rng.integers(0, 1000, ROW_COUNT),
    }
)
rate = listings["district"].map({"centre": 16, "harbour": 13, "hills": 11}) - 2 * (listings["floor"] == 0)
rent = 3 * listings["area"] ** 0.75 * rate * (1 + (listings["listed"] - listings["listed"].min()).dt.days / 5000)
rent *= rng.normal(1, 0.05, ROW_COUNT)
listings.loc[rng.random(ROW_COUNT) < 0.05, "floor"] = np.nan

model = pf.Regressor().fit(listings[:1500], rent[:1500])
lower, upper = model.predict_interval(listings[1500:])
print(model.summary())
print(f"\nOn new rows R² is {model.score(listings[1500:], rent[1500:]):.3f}", end=", ")
print(f"and the 90% intervals cover {rent[1500:].between(lower, upper).mean():.0%}.")

Path("plots").mkdir(exist_ok=True)
pf.plot.fit(model, listings[1500:], rent[1500:]).savefig("plots/table_fit.png")
pf.plot.effects(model, listings).savefig("plots/table_effects.png")
print("Saved plots/table_fit.png and plots/table_effects.png")
