"""The user's names in a plot."""

import warnings

from exarl_lite.run.output.figures import new_figure, save_figure


def drawn(path, heading, labels):
    figure, axes = new_figure("x", "y")
    for label in labels:
        axes.plot([0, 1], label=label)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as of a missing glyph, or of a layout with no room
        save_figure(figure, heading, path, 1)
    return figure, axes


def test_long_text_stays_inside_the_picture(tmp_path):
    labels = [f"DQN with LSTM, env_kwargs {dict.fromkeys(range(30), i)} $x" for i in range(12)]
    figure, axes = drawn(tmp_path / "p.png", "a_very_long_name_" * 12, labels)
    figure.draw_without_rendering()
    for part in (figure.legends[0], axes.title):
        assert all(figure.bbox.contains(*corner) for corner in part.get_window_extent().corners())
    assert axes.get_window_extent().height > 250


def test_a_character_is_drawn_by_a_font_that_has_it_or_as_its_code(tmp_path, capsys):
    _, axes = drawn(tmp_path / "p.png", "Реактор \U0001d49c \U000e0100", ["反応器"])
    assert axes.get_title() == "Реактор \U0001d49c \\U000e0100"
    assert "No font here has" in capsys.readouterr().err
