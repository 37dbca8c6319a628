"""Native data in the releases' layouts. Jacobians are numerical, and distances are astropy's."""

import json

import h5py
import numpy as np
import pandas as pd
from astropy.cosmology import FlatLambdaCDM

LVK = FlatLambdaCDM(67.9, 0.3065)
YEAR = 365.25 * 86400
O3A, O3B = (1238166018, 1253977218), (1256655618, 1269363618)


def read(node):
    return {name: node[name][()].astype(float) for name in node}


def compound(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def write(node, columns, **attributes):
    node.update(columns)
    node.attrs.update(attributes)


def cartesian(a, cosine, azimuth):
    sine = np.sqrt(1 - cosine**2)
    return np.array([a * sine * np.cos(azimuth), a * sine * np.sin(azimuth), a * cosine])


def polar(a, cosine, azimuth):
    return np.array([a, np.arccos(cosine), azimuth])


def stored_spins(rows, chart):
    """Both spins in `chart` at random azimuths, and the density of (m1, m2, z, spins) there."""
    rng = np.random.default_rng(0)
    density, spins = rows["prior"] / rows["mass_1_source"], []
    for i in "12":
        azimuth = rng.uniform(0, 2 * np.pi, len(density))
        point = np.array([rows[f"a_{i}"], rows[f"cos_tilt_{i}"], azimuth])
        steps = [chart(*(point + 1e-20j * step[:, None])).imag / 1e-20 for step in np.eye(3)]
        density = density / (2 * np.pi) / np.abs(np.linalg.det(np.transpose(steps)))
        spins.append(chart(*point))
    return spins, density


def with_missed(rows):
    """The found rows and some missed ones, and a FAR for each of two searches."""
    count = len(rows["prior"])
    index = np.r_[:count, :2000]
    found, first = np.arange(len(index)) < count, index % 2 == 0
    fars = np.where(found & first, 0.5, 2.0), np.where(found & ~first, 0.1, np.inf)
    return {name: values[index] for name, values in rows.items()}, found, fars


def _parts(rows):
    rows, found, fars = with_missed(rows)
    masses = rows["mass_1_source"], rows["mass_1_source"] * rows["mass_ratio"]
    weight = np.random.default_rng(1).uniform(0.5, 2, len(found))
    return rows | {"prior": rows["prior"] * weight}, masses, weight, found, fars


def _times(count, runs):
    rng = np.random.default_rng(2)
    return rng.uniform(*np.array(runs)[rng.integers(len(runs), size=count)].T)


def write_o3(path, rows, total, years, semianalytic=False, runs=(O3A, O3B)):
    rows, masses, weight, found, fars = _parts(rows)
    spins, density = stored_spins(rows, cartesian)
    early = semianalytic & (np.arange(len(found)) % 3 == 0)
    columns = {"mass1_source": masses[0], "mass2_source": masses[1], "redshift": rows["redshift"]}
    columns |= {f"spin{i + 1}{c}": spins[i][j] for i in (0, 1) for j, c in enumerate("xyz")}
    columns |= {"sampling_pdf": density, "mixture_weight": weight}
    columns |= {"ifar_gstlal": ~early / fars[0], "ifar_cwb": ~early / fars[1]}
    columns |= {"mass1": 2 * masses[0], "gps_time": _times(len(found), runs)}
    columns["optimal_snr_net"] = np.where(early & ~found, 9.0, 11.0)
    if semianalytic:
        columns["name"] = np.where(early, np.resize([b"o1", b"o2"], len(early)), b"o3")
    with h5py.File(path, "w") as file:
        group = file.create_group("injections")
        write(group, columns, total_generated=total, analysis_time_s=years * YEAR)


def write_o4(path, rows, total, years, form, semianalytic=False):
    rows, masses, weight, found, fars = _parts(rows)
    spins, density = stored_spins(rows, cartesian if form == "cartesian" else polar)
    parts = "xyz" if form == "cartesian" else ("_magnitude", "_polar_angle", "_azimuthal_angle")
    columns = {"mass1_source": masses[0], "mass2_source": masses[1]}
    columns["z" if form == "factored" else "redshift"] = rows["redshift"]
    columns |= {f"spin{i + 1}{c}": spins[i][j] for i in (0, 1) for j, c in enumerate(parts)}
    if form == "factored":
        names = ["mass1_source", "mass2_source_GIVEN_mass1_source", "z"]
        names += [f"spin{i}{part}" for i in "12" for part in parts[:2]]
        columns |= {f"lnpdraw_{name}": np.log(density * 4 * np.pi**2) / 7 for name in names}
        columns["lnpdraw_spin1_azimuthal_angle"] = np.full(len(found), -np.log(2 * np.pi))
    else:
        columns["lnpdraw_" + "_".join(columns)] = np.log(density)
    early = semianalytic & (np.arange(len(found)) % 3 == 0)
    columns |= {"weights": weight, "time_geocenter": _times(len(found), (O3A, O3B))}
    columns["cwb-bbh_far"], columns["pycbc_far"] = np.where(early, np.nan, fars)
    if semianalytic:
        columns["semianalytic_observed_phase_maximized_snr_net"] = early * (9.0 + 2 * found)
    with h5py.File(path, "w") as file:
        attributes = {"total_generated": total, "total_analysis_time": years * YEAR}
        write(file, {"events": compound(columns)}, searches=["cwb-bbh", "pycbc"], **attributes)


def distance(redshift):
    return LVK.luminosity_distance(redshift).value


def write_injection_summary(path, rows, total, years, with_density=True, cut=False):
    rows, masses, weight, found, fars = _parts(rows)
    spins, density = stored_spins(rows, cartesian)
    columns = {"m1_source": masses[0], "m2_source": masses[1], "q": rows["mass_ratio"]}
    columns |= {f"s{i + 1}{c}": spins[i][j] for i in (0, 1) for j, c in enumerate("xyz")}
    columns |= {"d_luminosity": distance(rows["redshift"]), "ifar": 1 / np.minimum(*fars)}
    if cut:
        columns["ifar"] = cut / np.random.default_rng(3).uniform(size=len(found))
    if with_density:
        columns |= {"sampling_pdf": density, "weights": weight / total}
    with h5py.File(path, "w") as file:
        write(file, columns, N_inj=total, TOBS=years, Z=1 if with_density else 575.38, obs_run="O3")


def detector_frame(rows):
    mass = rows["mass_1_source"] * (1 + rows["redshift"])
    spins = {name: rows[name] for name in ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")}
    masses = {"mass_1": mass, "mass_2": mass * rows["mass_ratio"]}
    return masses | {"luminosity_distance": distance(rows["redshift"])} | spins


def write_pesummary(path, rows, split=False):
    # The file's own redshifts and source masses are in another cosmology, and must go unused.
    columns = detector_frame(rows) | {
        name: 1.1 * rows[name] for name in ("redshift", "mass_1_source")
    }
    with h5py.File(path, "w") as file:
        file["history/creator"] = "test"
        file["C01:IMRPhenomXPHM/posterior_samples"] = compound(columns)[:10]
        if split:
            file["C01:Mixed/posterior_samples/parameter_names"] = np.array(list(columns), "S")
            file["C01:Mixed/posterior_samples/samples"] = np.transpose(list(columns.values()))
        else:
            file["C01:Mixed/posterior_samples"] = compound(columns)


def write_gwtc1(path, rows):
    names = ["m1_detector_frame_Msun", "m2_detector_frame_Msun", "luminosity_distance_Mpc"]
    names += ["spin1", "spin2", "costilt1", "costilt2"]
    table = compound(dict(zip(names, detector_frame(rows).values(), strict=True)))
    with h5py.File(path, "w") as file:
        file.update(Overall_posterior=table, IMRPhenomPv2_posterior=table[:9], prior=table[:5])


def bilby_columns(rows):
    columns = detector_frame(rows)
    first, second = columns.pop("mass_1"), columns.pop("mass_2")
    columns |= {f"tilt_{i}": np.arccos(columns.pop(f"cos_tilt_{i}")) for i in "12"}
    chirp_mass = (first * second) ** 0.6 / (first + second) ** 0.2
    return columns | {"chirp_mass": chirp_mass, "mass_ratio": second / first}


def write_bilby_json(path, rows):
    content = {name: list(values) for name, values in bilby_columns(rows).items()}
    path.write_text(json.dumps({"posterior": {"__dataframe__": True, "content": content}}))


def cogwheel_columns(rows):
    names = ("m1", "m2", "d_luminosity")
    columns = dict(zip(names, detector_frame(rows).values(), strict=False))
    for i in "12":
        spin = cartesian(rows[f"a_{i}"], rows[f"cos_tilt_{i}"], 1.0)
        columns |= dict(zip((f"s{i}x_n", f"s{i}y_n", f"s{i}z"), spin, strict=True))
    return columns


def write_cogwheel(path, rows):
    # Half the rows twice, at half the weight.
    frame = pd.DataFrame(cogwheel_columns(rows)).assign(weights=1.0)
    frame.loc[:499, "weights"] = 0.5
    path.parent.mkdir(parents=True)
    pd.concat([frame, frame[:500]], ignore_index=True).to_feather(path)
