"""Whether a campaign's rows bear out what it states: its support, its time and its draws."""

import logging
from itertools import pairwise

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.draws import DRAWS, Draw
from flowpop.data.frames import LVK
from flowpop.data.samples import MASS_REDSHIFT, Injections, Samples
from flowpop.data.times import OBSERVING_RUNS, duration_yr, in_spans
from flowpop.errors import InputError

logger = logging.getLogger(__name__)

# LVK's O1–O3 set has 2 of its 40,969 rows past its largest redshift.
_STRAY_SHARE = 1e-3
# A gap counts if it is wider than this share of its position and would have held this many rows.
_LEAST_GAP, _LEAST_MISSING_ROWS = 0.01, 25
_EDGE_ROWS, _LEAST_EDGE_ROWS = 100, 30
_MOST_STRAYS = 10
_TOY_ROWS = 10_000
_PROBE_ROWS = 100_000
# LVK's sets may start in the engineering weeks before a run's official start.
_ENGINEERING_YR = 0.12


def check_campaign(campaign: Injections) -> None:
    """Refuse injections that contradict their own support, time or number of draws."""
    campaign.samples.check(campaign.source)
    _check_time(campaign)
    drawn = campaign.in_cosmology(campaign.drawn_in or campaign.cosmology)
    if not drawn.wider_draw:
        _check_inside(drawn)
    rows = drawn.samples
    try:
        _check_filled(drawn)
        _check_filled_in_each_period(drawn)
        _check_efficiency(drawn)
    except InputError as error:
        if len(rows) > _TOY_ROWS or np.ptp(rows.prior) > 0:
            raise
        # A few rows of one constant density are a box made by hand, to try the program out.
        logger.warning(f"{error} These look like toy injections, so the analysis goes ahead.")


def abrupt_end(
    values: Array, bound: float, *, upper: bool, trust_beyond: bool = False
) -> float | None:
    """Where positive `values` stop abruptly short of `bound`, or None if they do not.

    Found rows thin out gradually where sources become too faint, and that leaves nothing unknown.
    Where the draw itself ends, the last rows are as dense as those before them. A few strays far
    from the rest do not count, unless `trust_beyond` is set and one lies past the bound.
    """
    count = min(_EDGE_ROWS, len(values) // 10)
    if count < _LEAST_EDGE_ROWS:
        return None
    sign, size = -1 if upper else 1, 2 * count + _MOST_STRAYS
    outermost = sign * np.sort(np.partition(sign * values, size)[: size + 1])
    with np.errstate(all="ignore"):
        # How far each row is inside the bound, in the logarithm, from the outermost inwards.
        depths = sign * np.log(outermost / bound)
        if trust_beyond and depths[0] <= 0:
            return None
        spacing = (depths[-1] - depths[_MOST_STRAYS]) / (2 * count)
        is_apart = np.diff(depths[: _MOST_STRAYS + 1]) > 2 * _LEAST_MISSING_ROWS * spacing
        strays = int(np.flatnonzero(is_apart).max(initial=-1)) + 1
        gap, middle, inner = depths[[strays, strays + count, strays + 2 * count]]
        outer_width, inner_width = middle - gap, inner - middle
    # Rows that thin out even linearly make the outer stretch 2.4 times as wide as the inner.
    is_abrupt = 0 < outer_width < 2 * inner_width
    if is_abrupt and gap > _LEAST_GAP and count * gap > _LEAST_MISSING_ROWS * outer_width:
        return float(outermost[strays])
    return None


def _check_time(campaign: Injections) -> None:
    spans, source = sorted(campaign.gps_spans), campaign.source
    if not spans:
        return
    if any(later[0] < earlier[1] - 0.01 * np.ptp(earlier) for earlier, later in pairwise(spans)):
        raise InputError(f"{source}: its periods overlap, so some time would count twice.")
    whole_runs = sum(span in OBSERVING_RUNS.values() for span in spans)
    if campaign.analysis_time_yr > 1.02 * duration_yr(spans) + _ENGINEERING_YR * whole_runs:
        raise InputError(
            f"{source}: analysis_time_yr is {campaign.analysis_time_yr:.4g}, longer than the "
            f"{duration_yr(spans):.4g} yr from gps_start to gps_end. It must be in years."
        )
    if campaign.gps is not None and (share := 1 - in_spans(campaign.gps, spans).mean()) > 0.02:
        raise InputError(
            f"{source}: {share:.0%} of the rows have times outside gps_start to gps_end. To use "
            "part of a campaign, give 'runs' under [events]."
        )


def _check_inside(campaign: Injections) -> None:
    rows = campaign.samples
    # The margins allow for rounding, and for a draw made in a slightly different cosmology.
    for name, outside, hint in (
        ("mass_max", rows["mass_1_source"] > 1.001 * campaign.mass_max, "source-frame masses"),
        ("mass_min", rows["mass_2_source"] < 0.999 * campaign.mass_min, "source-frame masses"),
        ("redshift_max", rows["redshift"] > 1.01 * campaign.redshift_max, "redshifts"),
    ):
        if (share := outside.mean()) > _STRAY_SHARE:
            raise InputError(
                f"{campaign.source}: {share:.1%} of the rows lie outside the stated support, past "
                f"{name} = {getattr(campaign, name):g}. Check that the columns hold {hint}. If "
                "the support is meant to be only part of the draw, state wider_draw = true under "
                "[injections]."
            )


def _check_filled(campaign: Injections) -> None:
    rows, source = campaign.samples, campaign.source
    edges = [
        ("mass_1_source", campaign.mass_max, True, f"mass_max = {campaign.mass_max:g}"),
        ("mass_2_source", campaign.mass_min, False, f"mass_min = {campaign.mass_min:g}"),
        ("mass_1_source", campaign.mass_min, False, f"mass_min = {campaign.mass_min:g}"),
        ("redshift", campaign.redshift_max, True, f"redshift_max = {campaign.redshift_max:g}"),
        # No support is stated for these. About 1% of detections or fewer lie past each bound.
        ("redshift", 0.05, False, "0"),
        ("mass_ratio", max(0.2, campaign.mass_min / campaign.mass_max), False, "unequal masses"),
        ("mass_ratio", 1.0, True, "1"),
        *((name, 0.998, True, "0.998") for name in ("a_1", "a_2") if rows.has_spins),
    ]
    for name, bound, upper, goal in edges:
        edge = abrupt_end(rows[name], bound, upper=upper, trust_beyond=campaign.wider_draw)
        if edge is not None:
            raise InputError(
                f"{source}: the rows do not fill the support. They stop abruptly at {name} = "
                f"{edge:.4g}, short of {goal}, so the sensitivity beyond is unknown."
            )
    probe = _probe(rows)
    if hole := _hole(probe["mass_1_source"], campaign.mass_min, campaign.mass_max):
        raise InputError(
            f"{source}: the rows do not fill the support. None has mass_1_source between "
            f"{hole[0]:.4g} and {hole[1]:.4g}, so the sensitivity there is unknown."
        )
    if has_aligned_spins(probe):
        raise InputError(
            f"{source}: the spins are aligned or zero, so the sensitivity to tilted spins is "
            "unknown."
        )
    # Few far sources are found, so only the density can show where their draw ended.
    for name, draw in DRAWS.items():
        if campaign.redshift_max > 1.01 * draw.redshift_max and _follows(probe, draw):
            raise InputError(
                f"{source}: the rows do not fill the support. Their density is that of the draw "
                f"'{name}', which ends at z = {draw.redshift_max:g}, short of redshift_max = "
                f"{campaign.redshift_max:g}."
            )


def _check_filled_in_each_period(campaign: Injections) -> None:
    """Refuse masses that were drawn in some of the periods only, whose VT would lack the rest."""
    if campaign.gps is None or len(campaign.gps_spans) < 2:
        return
    for name, bound, upper in (
        ("mass_1_source", campaign.mass_max, True),
        ("mass_2_source", campaign.mass_min, False),
    ):
        values = campaign.samples[name]
        for span in campaign.gps_spans:
            edge = abrupt_end(values[in_spans(campaign.gps, [span])], bound, upper=upper)
            if edge and np.sum((values - edge) * (bound - values) > 0) >= _LEAST_EDGE_ROWS:
                raise InputError(
                    f"{campaign.source}: from GPS {span[0]:.0f} to {span[1]:.0f} the rows do not "
                    f"fill the support. They stop abruptly at {name} = {edge:.4g}, short of "
                    f"{bound:g}, so the sensitivity beyond is unknown for that time."
                )


def has_aligned_spins(rows: Samples) -> bool:
    """Whether there are spin columns, and in many rows but never with a tilt."""
    if not rows.has_spins or len(rows) < _LEAST_EDGE_ROWS:
        return False
    return not (rows["a_1"] * (1 - np.abs(rows["cos_tilt_1"])) > 1e-9).any()


def _probe(rows: Samples) -> Samples:
    """An even share of the rows, enough to show their distribution."""
    return rows.select(slice(None, None, 1 + len(rows) // _PROBE_ROWS))


def _hole(values: Array, low: float, high: float) -> tuple[float, float] | None:
    """An empty stretch between `low` and `high` that has dense rows on both sides."""
    count, ordered = _LEAST_EDGE_ROWS, np.log(np.unique(values))
    index = np.arange(count, len(ordered) - count - 1)
    start, end = ordered[index], ordered[index + 1]
    widths = np.maximum(start - ordered[index - count], ordered[index + 1 + count] - end)
    gaps = np.minimum(end, np.log(high)) - np.maximum(start, np.log(low))
    # Thousands of gaps are tried, so each must be twice as unlikely as one edge.
    found = (gaps > _LEAST_GAP) & (count * gaps > 2 * _LEAST_MISSING_ROWS * widths)
    return (np.exp(start[found][0]), np.exp(end[found][0])) if found.any() else None


def _follows(rows: Samples, draw: Draw) -> bool:
    """Whether `prior` is the density of this draw, to 2% in most rows: a mixture has others."""
    mass, ratio, redshift = (rows[column] for column in MASS_REDSHIFT)
    with np.errstate(all="ignore"):
        density = draw.density(mass, ratio, redshift, LVK, with_spins=rows.has_spins)
        return bool(np.mean(np.abs(density / rows.prior - 1) < 0.02) > 0.5)


def _check_efficiency(campaign: Injections) -> None:
    """Refuse a campaign that would have found more of the nearest sources than there are."""
    rows, probe = campaign.samples, _probe(campaign.samples)
    light, heavy = np.quantile(probe["mass_1_source"], [0.3, 0.9])
    ratio, (near, far) = np.median(probe["mass_ratio"]), np.quantile(probe["redshift"], [0.02, 0.2])
    # Both magnitudes span 1, and both cosines 2.
    volume = (heavy - light) * (1 - ratio) * (far - near) * (4 if rows.has_spins else 1)
    box = (rows["redshift"] > near) & (rows["redshift"] < far) & (rows["mass_ratio"] > ratio)
    box &= (rows["mass_1_source"] > light) & (rows["mass_1_source"] < heavy)
    if volume > 0:
        terms = rows.weight[box] / rows.prior[box] / (campaign.total_generated * volume)
        if terms.sum() - 4 * np.sqrt(np.sum(terms**2)) > 1.05:
            raise InputError(
                f"{campaign.source} implies that {terms.sum():.0%} of nearby mergers are found. "
                "Either total_generated leaves out missed draws, or rows are listed twice, or "
                "'prior' is not the draw's normalised density."
            )
