import numpy as np
import pytest
import SimpleITK
from scipy import ndimage

from easylens.errors import InputError
from easylens_indexer.cases import read_cases
from imaging.scan_files import make_ct_values, write_image

POINT_HEADER = "image,x_mm,y_mm,z_mm,diameter_mm,role,read\n"
ORIGIN = (-30.0, -20.0, -100.0)


def write_scan(path, spacing=(1.0, 1.0, 1.0), direction=(1, 0, 0, 0, 1, 0, 0, 0, 1), seed=0):
    image = SimpleITK.GetImageFromArray(make_ct_values((40, 64, 64), seed=seed))
    image.SetOrigin(ORIGIN)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    path.parent.mkdir(exist_ok=True)
    SimpleITK.WriteImage(image, path)
    return image


@pytest.fixture
def read_csv(tmp_path):
    write_scan(tmp_path / "ct.mha")
    write_image(tmp_path / "a.png", np.random.default_rng(0).integers(0, 256, (64, 96), np.uint8))

    def read_csv(text):
        (tmp_path / "cases.csv").write_text(text)
        return read_cases(tmp_path / "cases.csv", finding="nodule", window="lung")

    return read_csv


def compute_positions(study, mask):
    """Return the LPS positions [n, 3] of the mask's pixels."""
    return np.array(
        [study.geometry.voxel_to_position(index, *pixel) for index in mask for pixel in np.argwhere(mask[index])]
    )


@pytest.mark.parametrize(
    "direction", [(1, 0, 0, 0, 1, 0, 0, 0, 1), (-1, 0, 0, 0, -1, 0, 0, 0, 1), (0.8, 0, 0.6, 0, 1, 0, -0.6, 0, 0.8)]
)
def test_point_becomes_sphere_at_its_position(read_csv, tmp_path, direction):
    center = write_scan(tmp_path / "ct.mha", (0.7, 0.7, 1.0), direction).TransformContinuousIndexToPhysicalPoint(
        (20, 41.3, 9)
    )
    (case,) = read_csv(f"{POINT_HEADER}ct.mha,{','.join(map(str, center))},12")
    study, labels = case.load()
    lesion_positions = compute_positions(study, labels.lesions["nodule"])
    assert lesion_positions.mean(0) == pytest.approx(center, abs=0.1)
    assert len(lesion_positions) * 0.49 == pytest.approx(np.pi / 6 * 12**3, rel=0.03)
    assert case.extent_mm == pytest.approx((40, 44.8, 44.8))


@pytest.mark.parametrize(("diameter", "pixel_count"), [(0.01, 1), (4.2, 13)])
def test_point_between_thick_slices_preserves_size(read_csv, tmp_path, diameter, pixel_count):
    write_scan(tmp_path / "thick.mha", (1.0, 1.0, 5.0))
    (case,) = read_csv(f"{POINT_HEADER}thick.mha,0,0,-87.6,{diameter}")
    assert {index: plane.sum() for index, plane in case.load()[1].lesions["nodule"].items()} == {2: pixel_count}


def test_parse_shape_accepts_localized_numbers(read_csv):
    localized_text = POINT_HEADER.replace(",", ";") + "ct.mha;\u22122,5;\uff13;-8,05E+01;6,5"
    assert read_csv(localized_text) == read_csv(POINT_HEADER + "ct.mha,-2.5,3,-80.5,6.5")


def test_box_becomes_inscribed_ellipsoid(read_csv):
    (case,) = read_csv("image,x_min_mm,x_max_mm,y_min_mm,y_max_mm,z_min_mm,z_max_mm\nct.mha,-10,10,0,6,-90,-80")
    study, labels = case.load()
    lesion_positions = compute_positions(study, labels.lesions["nodule"])
    assert (lesion_positions.min(0).tolist(), lesion_positions.max(0).tolist()) == ([-10, 0, -90], [10, 6, -80])
    assert len(lesion_positions) == pytest.approx(np.pi / 6 * 20 * 6 * 10, rel=0.1)


def test_shapes_are_separate_lesions_and_are_not_outvoted(read_csv):
    (case,) = read_csv("image,x,y,diameter,x_min,y_min,x_max,y_max\na.png,80,10,8\na.png,,,,10,20,30,26\na.png,,,")
    (image,) = case.slices()
    boxes = ndimage.find_objects(ndimage.label(image.masks["nodule"])[0])
    assert boxes == [np.s_[6:14, 76:84], np.s_[20:26, 10:30]]
    assert (image.ignore, case.complete, case.extent_mm) == (None, True, None)


def test_mask_overrides_shape_columns(read_csv, tmp_path):
    write_image(tmp_path / "m.png", np.eye(64, 96, dtype=np.uint8))
    assert read_csv("image,mask,x,diameter_mm\na.png,m.png,left,7") == read_csv("image,mask\na.png,m.png")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (POINT_HEADER + "ct.mha,0,0,80,5", "outside"),
        (POINT_HEADER + "ct.mha,-40,0,-80,50", "outside"),
        (POINT_HEADER + "ct.mha,0,0,-80,", "lacks diameter_mm"),
        (POINT_HEADER + "ct.mha,0,0,-80,-1", "diameter_mm must be positive"),
        (POINT_HEADER + "ct.mha,inf,0,-80,5", "x_mm must be a number"),
        (POINT_HEADER + "ct.mha,0,0,-80,5,wrong", "role must be"),
        (POINT_HEADER + "ct.mha,,,,,rejected", "no mask, point or box"),
        (POINT_HEADER + "ct.mha,,,,,,partial", "only partly read"),
        (POINT_HEADER + "a.png,0,0,0,5", "in pixels"),
        ("image,x,y,slice,diameter\nct.mha,5,5,5,5", "in millimetres"),
        ("image,x,y,diameter\na.png,10,70,5", "outside"),
        ("image,x_min,y_min,x_max,y_max\na.png,30,30,10,10", "two corners"),
        (
            "image,x_min_mm,y_min_mm,z_min_mm,x_max_mm,y_max_mm,z_max_mm\nct.mha,9,6,-90,1,2,-80",
            "RAS coordinates, swap",
        ),
        ("image,x_min,y_min,x_max,y_max\na.png,0.6,0.25,0.7,1.0", "fractions"),
        ("image,x,y,diameter\na.png,0.6,0.25,12", "fractions"),
        ("image,finding,x_min,y_min,x_max,y_max\na.png,nodule,0,0,0,0", "no mask, point or box"),
        ('image,x,y,diameter\na.png,"1,200",30.0,5', "'1,200', whose separator"),
        ("image;x;y;diameter\na.png;1.200;30;5", "'1.200', whose separator"),
        ("image;x_mm;y_mm;z_mm;diameter_mm\nct.mha;0;0;-1.080;5,5", "'-1.080', whose separator"),
        ("image,mask,xmin,ymin,xmax,ymax\na.png,,10,20,30,40", "coordinates in xmin, ymin, xmax, ymax"),
        ("image,mask,Center X,Center Y\na.png,,10,20", "coordinates in Center X, Center Y"),
        ("image,mask,left,top,width,height\na.png,,10,20,5,5", "coordinates in left, top"),
        ('image,mask,bbox\na.png,,"[10, 20, 5, 5]"', "coordinates in bbox"),
        ("image,mask,EncodedPixels\na.png,,100 5 196 5", "coordinates in EncodedPixels"),
        ("image,mask,y_mm,z_mm\nct.mha,,3,-80", "coordinates in y_mm, z_mm"),
    ],
)
def test_invalid_shape_error_names_cause(read_csv, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv(text)


def test_partial_reading_ignores_unlabeled_pixels(read_csv):
    (case,) = read_csv(f"{POINT_HEADER}ct.mha,-20,-10,-90,3,,partial\nct.mha,10,20,-70,1,rejected,partial")
    images = {image.slice: image for image in case.slices()}
    assert (list(images), case.complete, case.lesion_image_count) == ([9, 10, 11, 30], False, 3)
    assert np.array_equal(images[10].ignore, ~images[10].masks["nodule"])
    assert ndimage.find_objects((~images[30].ignore).astype(int)) == [np.s_[34:47, 34:47]]
    assert not images[30].masks


def test_role_and_read_columns_change_labels_hash(read_csv):
    extra_rows = [
        "",
        "\nct.mha,,,,,,partial",
        *(f"\nct.mha,10,20,-70,4,{role}" for role in ("lesion", "ignore", "rejected")),
    ]
    cases = [read_csv(f"{POINT_HEADER}ct.mha,-20,-10,-90,3{extra_row}")[0] for extra_row in extra_rows]
    assert len({case.labels_hash for case in cases}) == len(extra_rows)
    assert 30 in cases[3].load()[1].ignore
    assert [image.ignore for image in cases[4].slices() if image.slice == 30] == [None]
    assert read_csv(f"{POINT_HEADER}ct.mha,-20,-10,-90,3,,partial\nct.mha,,,,,,full") == cases[:1]


@pytest.mark.parametrize("role", ["ignore", "rejected"])
def test_lesion_overrides_overlapping_point_of_another_role(read_csv, role):
    rows = f"{POINT_HEADER}ct.mha,0,0,-80,4"
    (_, lesion_only), (_, with_overlap) = (
        read_csv(text)[0].load() for text in (rows, f"{rows}\nct.mha,1,0,-80,9,{role}")
    )
    assert np.array_equal(with_overlap.lesions["nodule"][20], lesion_only.lesions["nodule"][20])
    assert not (getattr(with_overlap, role)[20] & lesion_only.lesions["nodule"][20]).any()


def test_read_cases_supports_luna16_annotations(read_csv, tmp_path, caplog):
    for seed, name in enumerate(["subset0/1.3.1", "subset1/1.3.2", "subset1/1.3.3", "seg-lungs-LUNA16/1.3.1"]):
        write_scan(tmp_path / f"{name}.mhd", seed=seed)
    header = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"
    positive, negative = read_csv(f"{header}1.3.1,-20,-10,-90,5.6\n1.3.1,10,20,-70,4.2\n1.3.9,0,0,0,5\n1.3.2,,,,")
    assert (positive.patient, positive.source.parent.name, positive.lesion_image_count, negative.findings) == (
        "1.3.1",
        "subset0",
        6,
        (),
    )
    assert "1 series with no .mhd" in caplog.text
    with pytest.raises(InputError, match="None of the series"):
        read_csv(f"{header}1.3.9,0,0,0,5")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seriesuid,coordX,coordY,coordZ,diameter_mm\n1.3.1,left,0,0,5", "coordX must be a number .*'left'"),
        ("seriesuid,coordX,coordY,diameter_mm\n1.3.1,0,0,5", "lacks coordZ. .* coordX, coordY, coordZ, diameter_mm"),
        ("seriesuid,coordX,coordX\n1.3.1,0,0", "coordX appears more than once"),
        ("image,X Min,Y Min,X Max,Y Max\na.png,1,30,5,10", r"Y Min \(30\) is greater than Y Max \(10\)"),
    ],
)
def test_row_error_names_column_as_written(read_csv, tmp_path, text, expected_message):
    write_scan(tmp_path / "1.3.1.mhd")
    with pytest.raises(InputError, match=expected_message):
        read_csv(text)


@pytest.mark.parametrize(
    "text",
    [
        "image,x_min,y_min,x_max,y_max\na.png,0,0,0.0,0",
        "image,x,y,diameter\na.png,-1,-1,-1",
        "image,mask,bbox,cx,cy\na.png,,[],0,0",
        "image,mask,width,height,spacing_x,spacing_y,z,x_ray_date\na.png,,96,64,0.7,0.7,-80,2020-01-02",
    ],
)
def test_placeholders_and_image_metadata_leave_row_lesion_free(read_csv, text):
    assert read_csv(text) == read_csv("image,mask\na.png,")


@pytest.mark.parametrize(
    "text",
    [
        "image,mask,coordX,coordY,coordZ,diameter_mm\nct.mha,,1.125,3,-80,6",
        "image;x_mm;y_mm;z_mm;diameter_mm\nct.mha;1,125;3,000;-80,000;6,000",
    ],
)
def test_luna16_headings_and_three_decimals_give_same_point(read_csv, text):
    assert read_csv(text) == read_csv(f"{POINT_HEADER}ct.mha,1.1250,3,-80,6")
